import json
import os
import subprocess
import sys

PROGRAM = r"""
import logging
from api.logs import configure_logging
configure_logging("decode-0")
log = logging.getLogger("x")
log.info("started")
log.warning("a\nb\x1b[2J", extra={"request_id": "r1"})
logging.getLogger("httpx").info("GET http://user:password@host")
"""


def logged(**variables):
    words = [sys.executable, "-c", PROGRAM]
    result = subprocess.run(words, env=os.environ | variables, capture_output=True, text=True)
    return result.stderr.splitlines()


def test_a_record_is_one_line_that_names_its_service_and_request():
    first, second = logged(KVRELAY_LOG_LEVEL="debug")
    assert first.endswith("INFO    decode-0: started")
    assert second.endswith(r"WARNING decode-0: a\nb\x1b[2J [r1]")


def test_json_records_follow_the_level():
    (record,) = map(json.loads, logged(KVRELAY_LOG_FORMAT="json", KVRELAY_LOG_LEVEL="warning"))
    expected = {"level": "warning", "service": "decode-0", "message": "a\nb\x1b[2J"}
    assert record.items() > (expected | {"request_id": "r1"}).items()
