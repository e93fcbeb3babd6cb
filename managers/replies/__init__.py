"""How models write reasoning and tool calls. One description drives the streaming parser and the forcing grammar."""
