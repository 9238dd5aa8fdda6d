"""Ways to repeat an answer elsewhere: a `vlmdemo ask` command, or a Python script that does not need vlmdemo."""
