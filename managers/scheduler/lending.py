"""To be removed once the router imports `full_block_hashes`."""

from continuo.managers.scheduler.sequence import full_block_hashes

hashes_of = full_block_hashes
