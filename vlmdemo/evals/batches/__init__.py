"""A batch puts questions about many files to several columns, and scores the answers.

A *column* is a model with its settings, and its *spec* is that written as text, such as `owner/name,4bit,budget=512`.
A *cell* is one question, on one picture, page or clip, in one column. Each finished cell is one *line* of results.

Among a column's settings, the *budget* is the most visual tokens for one input. *Pruning* is the share of a clip's
tokens to drop, and *trim* leaves out a picture's blank margins. *Closer* has the model take a *closer look*: after its
first answer it is asked again on a few regions of the picture, and the best of these answers is kept.

In the order in which a batch uses them:

- `questions` has the types that describe what is to be asked.
- `reading/` turns a folder, a table or some uploads into questions.
- `running/` asks the cells that have no stored answer yet.
- `storage/` keeps the results, the grades and the other files in the output folder.
- `agreement` holds each answer against that of a reference column.
- `reporting/` sums up each column, gives a verdict and writes the report.
- `preferences/` ranks the columns by votes on pairs of answers.
- `judging/` has a model choose between answers, and checks that model.
- `grading` lets a person grade the answers afterwards.

Labels, votes, a judge and agreement stay apart. `reporting/conclusion.py` reads the last three from the output folder,
and orders the verdicts by strength. So the report, the terminal and the Python API agree. Agreement is not a score, and
never names a winner.
"""
