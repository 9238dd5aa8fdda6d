"""The Batch tab, which puts many questions to one or more columns. A *cell* is one question for one column.

- `tab` has the components and their handlers.
- `files` keeps the list of input files.
- `preview` shows how they will be read, and `choices` has its menus.
- `job` runs the batch in the background.
- `outcome` shows what a run produced, and `downloads` lists its files.
- `offers` has the forms for a judge and a reference column.
"""
