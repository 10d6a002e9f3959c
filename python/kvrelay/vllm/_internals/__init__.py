"""All that the plugin imports from vLLM, and all that differs between vLLM's releases.

There is one file for each subject. None of them compares version numbers: each looks for the
ability that it needs. `relied_on.py` lists every name of vLLM's that the plugin uses, and
`probes.py` checks that list at start-up.
"""
