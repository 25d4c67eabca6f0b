"""The parts of the `PreemptCallback` for the Hugging Face `Trainer`.

Read them in this order:

- `public` is the short adapter, on public hooks only. It serves the versions that lack a private name.
- `training` is the exact adapter. It puts safe points into the Trainer's loop, and brings a resumed run back
  to them.
- `adapter` is the base class of both. It has the Trainer write its usual files into our checkpoint.
  `peft_weights` adds what the Trainer drops from a PEFT model.
- `trl` saves what TRL's trainers keep of their own.
- `outputs` looks after the Trainer's best model and TensorBoard's logs, and `trackers` after W&B and MLflow.
- `hub` keeps our folders out of uploads.

Only `private` knows the names that transformers does not document. The other files reach them through it.
"""

__all__: list[str] = []
