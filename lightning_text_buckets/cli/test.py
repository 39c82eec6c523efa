"""``ltb-test``: score a checkpoint on a file, and train nothing."""

from lightning_text_buckets.cli.launch import launch


def main() -> None:
    launch("test")


if __name__ == "__main__":
    main()
