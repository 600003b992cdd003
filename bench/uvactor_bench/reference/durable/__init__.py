"""A durable counter service, on uvactor's entities and on their usual alternatives.

POST /counters/{key} increments the key's counter and returns the new value as text. Every implementation
syncs the increment to disk before it replies, and stores its data in BENCH_DATA_DIRECTORY.
"""
