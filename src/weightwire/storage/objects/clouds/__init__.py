"""Each cloud's usual variables and files, made into an obstore store.

obstore reads many variables by itself, and those go on working. This adds the ones that it lacks,
and checks those that would make it panic.
"""
