"""Everything that depends on the insides of torch, or on its release.

The rest of the library uses only torch's public interface, and comes here for anything else. So this is the
package to check when torch has a new release. Nothing here imports torch until it is called.

1. `versions.py` hides the differences between the supported releases.
2. `private_api.py` has every private name that we use, and checks that it exists.
3. `rank_device.py` decides which GPU belongs to this rank.
"""
