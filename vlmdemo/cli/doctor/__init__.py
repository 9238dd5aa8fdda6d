"""`vlmdemo doctor`: checks that this machine can run the models. Each check gives one line for a bug report."""
