"""How much text a comparison reads by default. Kept apart, so that the flags' help imports no quantiser."""

SAMPLES, LENGTH = 8, 256
