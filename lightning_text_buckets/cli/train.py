"""``ltb-train``: fit, test, and leave it all in one folder."""

from lightning_text_buckets.cli.launch import launch


def main() -> None:
    launch("train")


if __name__ == "__main__":
    main()
