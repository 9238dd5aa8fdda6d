"""The Python API and OpenAI's protocol, with the code that they share with the HTTP endpoints and the commands.

- A *column* is a model with its own settings, such as `owner/name,4bit,budget=320`. A comparison has several.
- A *budget* is the most visual tokens for one image or video. "auto" suits the device, and "released" is what the
  model's own processor does.
- A *task*, such as "point" or "read", is a kind of question that each model family words in its own way.
- A *thread* of a conversation is one column's questions and answers.
- *Marks* are the points, boxes and other shapes that an answer locates in its inputs.
"""
