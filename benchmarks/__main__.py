from benchmarks.cli import app

app(prog_name="kvrelay bench")
