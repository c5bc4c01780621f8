"""The calls of a `Communicator`, by job: their types and help texts. The layers below do the work.

Arrays are the common case, and `call` refuses a tree before it does anything else. So the methods
that take trees try `call` first, and an array pays nothing for them.
"""
