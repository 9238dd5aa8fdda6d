"""The Python API and OpenAI's protocol, with the code that they share with the HTTP endpoints and the commands.

- A *column* is a model with its own settings, such as `owner/name,4bit,budget=320`. A comparison has several.
- A *budget* is the most visual tokens for one image or video. "released" is what the model's own processor does.
- *Marks* are the points, boxes and other shapes that an answer locates in its inputs.
"""
