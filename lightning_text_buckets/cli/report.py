"""``ltb-report``: what each batching policy would make of a corpus."""

from lightning_text_buckets.cli.launch import launch


def main() -> None:
    launch("report")


if __name__ == "__main__":
    main()
