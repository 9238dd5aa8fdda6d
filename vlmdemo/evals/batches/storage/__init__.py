"""The files in a batch's output folder.

Two kinds of file lie there. The *records* are files of JSON lines that every run reads back: the answers (`results`)
and the grades given by hand (`grades`). The *outputs* are made anew from those by each run: `results_csv`,
`fields_xlsx`, the report, and any pictures from inside the table. The module `outputs` puts them in place, and makes
sure that a batch never overwrites a file that someone else wrote or edited.
"""
