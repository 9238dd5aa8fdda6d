"""Answers from a vLLM server, or from any other server that speaks OpenAI's protocol."""
