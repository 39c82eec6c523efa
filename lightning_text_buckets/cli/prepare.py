"""``ltb-prepare``: fill the cache ahead of a job."""

from lightning_text_buckets.cli.launch import launch


def main() -> None:
    launch("prepare")


if __name__ == "__main__":
    main()
