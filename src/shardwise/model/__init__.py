"""Describes a model: its class, config, structure and the source of each weight. Nothing here runs one."""
