"""What every other package uses: settings, options, errors, notes, units and the bundled files.

- The *page* is the web interface. The *owner* serves it, and a *visitor* uses it.
- A *column* is a model with its own settings. Its *spec* is its text form, such as `owner/name,4bit,budget=320`.
- A *layout* is how a model resizes and tiles one input. The *budget* is the most visual tokens that it may take.
- A *task*, such as pointing, is a question that is put to each family of models in that family's own words.
- A *vote* is a visitor's choice between the answers of a comparison.

Design decisions:

- An option is declared once, in the table in `options.py`. It is stored only when it is set, so a new one changes no
  existing key or file.
- Notes have a kind and errors a class, so that no code needs to branch on the words of a message.
"""
