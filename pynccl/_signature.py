"""Only for the pickles of release 0.2.0, which name this module."""

from ._plans.signature import Record as Record
