"""One file for each OpenAI route: its request, and the form of its answer."""
