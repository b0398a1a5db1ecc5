"""A traced step as a list of operations, from which one program is made for many trials.

A backend's reader writes the listing. All that follows is the same on each backend.

listing   the operations, and the values between them
axes      which axes of an operation's operands and results belong together
rewrites  faster forms of convolutions and poolings, for a CPU
padding   rounds widths and rows up to common sizes, and masks what that adds
formula   the listing without its sizes and constants, which is what trials share
draws     takes the random numbers out of a formula, to draw them once
"""
