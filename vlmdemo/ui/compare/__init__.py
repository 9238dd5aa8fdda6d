"""The Compare tab, which puts each message to several columns.

A *round* is one such conversation. In a *blind* round the columns are shuffled, and stay anonymous until the user has
voted for the best one or has revealed them. The votes make up the leaderboard.

`Round.blind` is the Blind switch, which is read at a round's first question. `Round.secret` says whether the columns
are anonymous now. `Round.result` reports the vote, and is empty until a blind round has been revealed.
`Round.vote` ties the vote to the answers that it was cast on.
"""
