"""What every other package uses: settings, options, errors, notes, units and the bundled files.

- The *page* is the web interface. The *owner* serves it, and a *visitor* uses it.
- A *column* is a model with its own settings. Its *spec* is its text form, such as `owner/name,4bit,budget=320`.
- A *layout* is how a model resizes and tiles one input.
"""
