"""The Python API and OpenAI's protocol, with the code that they share with the HTTP endpoints and the commands."""
