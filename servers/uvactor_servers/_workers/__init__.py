"""Several serving processes under one parent, for `--workers` and `--reload`.

The parent never imports the application and never accepts a connection. It owns the listening sockets, so they
stay open, with their backlogs, while workers come and go.

| Process | Module            | Job                                                                  |
|---------|-------------------|----------------------------------------------------------------------|
| parent  | `manager`         | the table of workers, socket assignment, shutdown                    |
| parent  | `supervisor`      | the policy of `--workers`: replacement, health checks, scaling       |
| parent  | `reloader`        | the policy of `--reload`                                             |
| parent  | `handle`          | one child process and its state                                      |
| parent  | `shared_sockets`  | one listening socket for each worker, or one for all                 |
| parent  | `metrics`         | merges the workers' metrics                                          |
| both    | `channel`         | the messages between them                                            |
| worker  | `worker`          | the child's entry point                                              |
| worker  | `accept_balancer` | fair `accept` on a socket that all workers share                     |
"""
