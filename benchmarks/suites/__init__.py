"""The subcommands of `kvrelay bench`. Each fills a `Report`."""
