"""``ltb-predict``: one prediction for each row of a file, from a checkpoint."""

from lightning_text_buckets.cli.launch import launch


def main() -> None:
    launch("predict")


if __name__ == "__main__":
    main()
