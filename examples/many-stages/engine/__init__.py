"""A toy inference engine. No `paths` covers this file, so a change to it runs every stage."""

BLOCK = 16


def blocks_for(tokens):
    return -(-tokens // BLOCK)
