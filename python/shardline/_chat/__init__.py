"""The shardline-chat command: conversations to rows of `input_ids` and `labels`."""
