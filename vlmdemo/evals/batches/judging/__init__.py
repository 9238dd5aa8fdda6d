"""Has a model judge a batch's answers, and checks that judge.

Without labels it compares the columns' answers. With labels it compares each answer that the rule is unsure of with
the right one. Either way it gets *pairs*, each in both orders, so a pair takes two *calls*.

- `judge` finds the judge's model, and `prompt` has what it is asked and reads its reply.
- `planning` chooses the pairs, and the *controls*, which are pairs whose outcome is known.
- `running` estimates the calls, and makes them.
- `checks` decides whether to trust the judge.
- `report` ranks the columns and scores the unsure answers, from what is stored.
"""
