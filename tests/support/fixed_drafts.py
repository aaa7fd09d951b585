"""The budget decides by the clock how many drafts to verify. These tests need drafts however busy the machine is."""

import contextlib
from unittest import mock

from tailrace._loading import loading


@contextlib.contextmanager
def fixed_drafts():
    """A pipeline that is loaded meanwhile verifies all the drafts that it can, in every step."""
    usual = loading.engine_options

    def fixed(*arguments):
        options = usual(*arguments)
        options.fixed_drafts = options.speculative_method != "none"
        return options

    with mock.patch.object(loading, "engine_options", fixed):
        yield
