"""The client itself. tools/make_sync.py derives the blocking one from the asyncio one."""
