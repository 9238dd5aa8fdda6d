"""The page of `vlmdemo open`, which shows one results folder for voting and grading.

It is a small server of its own, with no Gradio, no engine and no history, so nothing in it can run or delete a batch.
It shares the report's frame, the script that relays grades and votes, and the downloads with the Batch tab.
"""
