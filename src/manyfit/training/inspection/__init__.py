"""Looks into the user's objects: what they are, where they keep state and which files they read.

Nothing here imports a framework.

fingerprints   digests of code and values, which are the same in every process
state_finder   the places where the user's code can keep state
file_use       the files that the user's code opens
dataset_files  the paths that a data set holds
users_lines    names the user's line that is at fault
patches        the classes of other packages whose opening of files is observed
"""
