"""What a resumed run needs, beside its tracked objects, to end with the same bits as one that never stopped.

From the top: `progress` follows the user's loops. It has a `cursor` for each loader, which makes one of the
`passes` for each epoch. A pass reads from a `source`, and reaches its loader through a `loader_adapter`.
`stored` has the keys under which all of these are saved, and `hazards` what we can only warn of.
`datasets_streams` and `webdataset_stages` hold what we know of those two packages. `recounts` and `sharding`
read the script's source, through `syntax`, for what no object tells.
"""

__all__: list[str] = []
