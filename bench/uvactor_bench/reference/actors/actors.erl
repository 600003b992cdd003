%% The actor workloads on Erlang/OTP. The sizes are those of rounds.py.
%% Casts and calls go to a gen_server. The ring, spawning and memory use plain processes, which are lighter.
%% The plain_ workloads use bare sends and receives. A wrong result fails a pattern match.
-module(actors).
-behaviour(gen_server).
-export([main/1, init/1, handle_call/3, handle_cast/2]).

-define(RING_SIZE, 503).
-define(SUSPENDING_ACTOR_COUNT, 100).
-define(SECONDS, 1.0).
-define(IDLE_ACTOR_COUNT, 40000).
-define(MIN_IDLE_ACTOR_COUNT, 10000).

main(["plain", Name, Scale]) ->
    main(["plain_" ++ Name, Scale]);
main([Name, Scale]) ->
    try measure_workload(Name, list_to_float(Scale)) of
        {Metric, Value} ->
            io:format("{\"~s\": ~f}~n", [Metric, Value]),
            halt(0)
    catch
        Class:Reason:Stack ->
            io:format(standard_error, "~p~n", [{Class, Reason, Stack}]),
            halt(1)
    end.

measure_workload("ring", Scale) -> measure_rate(fun set_up_ring/1, 10000, Scale);
measure_workload("tell", Scale) -> measure_rate(fun set_up_tell/1, 10000, Scale);
measure_workload("ask", Scale) -> measure_rate(fun set_up_ask/1, 2000, Scale);
measure_workload("ask_between", Scale) -> measure_rate(fun set_up_ask_between/1, 2000, Scale);
measure_workload("suspend", Scale) -> measure_rate(fun set_up_suspend/1, 10000, Scale);
measure_workload("spawn", Scale) -> measure_rate(fun set_up_spawn_and_stop/1, 1000, Scale);
measure_workload("plain_tell", Scale) -> measure_rate(fun set_up_plain_tell/1, 10000, Scale);
measure_workload("plain_ask", Scale) -> measure_rate(fun set_up_plain_ask/1, 2000, Scale);
measure_workload("memory", Scale) ->
    Count = max(?MIN_IDLE_ACTOR_COUNT, round(?IDLE_ACTOR_COUNT * Scale)),
    Before = erlang:memory(total),
    repeat(Count, fun() -> 1 = call_plain(spawn(fun() -> run_plain_counter(0) end), 1) end),
    garbage_collect(),
    {memory, (erlang:memory(total) - Before) / Count}.

%% A set_up function returns a function that runs one round. Its argument is the expected running total.
measure_rate(Workload, Count, Scale) ->
    Round = Workload(Count),
    Round(Count),
    {rate, run_rounds(Round, Count, Count, erlang:monotonic_time(nanosecond), ?SECONDS * Scale)}.

run_rounds(Round, Count, Timed, Start, Duration) ->
    Round(Count + Timed),
    case (erlang:monotonic_time(nanosecond) - Start) / 1.0e9 of
        Elapsed when Elapsed >= Duration -> Timed / Elapsed;
        _ -> run_rounds(Round, Count, Timed + Count, Start, Duration)
    end.

repeat(0, _) -> ok;
repeat(Times, Step) -> Step(), repeat(Times - 1, Step).

set_up_ring(Count) ->
    Main = self(),
    Start = fun(Index) -> spawn_link(fun() -> receive Next -> run_ring_node(Index, Next, Main) end end) end,
    [First | Rest] = Nodes = lists:map(Start, lists:seq(0, ?RING_SIZE - 1)),
    lists:zipwith(fun erlang:send/2, Nodes, Rest ++ [First]),
    fun(_) ->
        First ! Count,
        receive {finished, Index} -> Index = Count rem ?RING_SIZE end
    end.

run_ring_node(Index, Next, Main) ->
    receive
        0 -> Main ! {finished, Index};
        Hops -> Next ! Hops - 1
    end,
    run_ring_node(Index, Next, Main).

set_up_tell(Count) ->
    Counter = start_server(0),
    fun(Expected) ->
        cast_repeatedly(Counter, Count),
        Expected = gen_server:call(Counter, 0, infinity)
    end.

set_up_ask(Count) ->
    Counter = start_server(0),
    fun(Expected) -> Expected = call_repeatedly(Counter, Count) end.

set_up_ask_between(Count) ->
    Caller = start_server({caller, start_server(0)}),
    fun(Expected) -> Expected = gen_server:call(Caller, Count, infinity) end.

set_up_suspend(Count) ->
    Counters = [start_server({suspending, 0}) || _ <- lists:seq(1, ?SUSPENDING_ACTOR_COUNT)],
    fun(Expected) ->
        repeat(Count div ?SUSPENDING_ACTOR_COUNT, fun() -> [gen_server:cast(C, 1) || C <- Counters] end),
        Expected = lists:sum([gen_server:call(C, 0, infinity) || C <- Counters])
    end.

set_up_spawn_and_stop(Count) ->
    fun(_) ->
        Counters = [spawn_monitor(fun() -> run_plain_counter(0) end) || _ <- lists:seq(1, Count)],
        Count = lists:sum([call_plain(Pid, 1) || {Pid, _} <- Counters]),
        [Pid ! stop || {Pid, _} <- Counters],
        repeat(Count, fun() -> receive {'DOWN', _, process, _, normal} -> ok end end)
    end.

set_up_plain_tell(Count) ->
    Counter = spawn_link(fun() -> run_plain_counter(0) end),
    fun(Expected) ->
        send_repeatedly(Counter, Count),
        Expected = call_plain(Counter, 0)
    end.

set_up_plain_ask(Count) ->
    Counter = spawn_link(fun() -> run_plain_counter(0) end),
    fun(Expected) -> Expected = call_plain_repeatedly(Counter, Count) end.

send_repeatedly(_, 0) -> ok;
send_repeatedly(Pid, Count) ->
    Pid ! 1,
    send_repeatedly(Pid, Count - 1).

call_plain_repeatedly(Pid, 1) -> call_plain(Pid, 1);
call_plain_repeatedly(Pid, Count) ->
    call_plain(Pid, 1),
    call_plain_repeatedly(Pid, Count - 1).

run_plain_counter(Total) ->
    receive
        Increment when is_integer(Increment) ->
            run_plain_counter(Total + Increment);
        {From, Amount} ->
            From ! {self(), Total + Amount},
            run_plain_counter(Total + Amount);
        stop ->
            ok
    end.

call_plain(Pid, Amount) ->
    Pid ! {self(), Amount},
    receive {Pid, Total} -> Total end.

cast_repeatedly(_, 0) -> ok;
cast_repeatedly(Server, Count) ->
    gen_server:cast(Server, 1),
    cast_repeatedly(Server, Count - 1).

%% With no timeout, as in the other programs, a call needs neither a timer nor an alias.
call_repeatedly(Server, 1) -> gen_server:call(Server, 1, infinity);
call_repeatedly(Server, Count) ->
    gen_server:call(Server, 1, infinity),
    call_repeatedly(Server, Count - 1).

start_server(State) ->
    {ok, Pid} = gen_server:start_link(?MODULE, State, []),
    Pid.

init(State) -> {ok, State}.

handle_call(Amount, _, Total) when is_integer(Total) -> {reply, Total + Amount, Total + Amount};
handle_call(Count, _, {caller, Counter} = State) -> {reply, call_repeatedly(Counter, Count), State};
handle_call(Amount, _, {suspending, Total}) ->
    erlang:yield(),
    {reply, Total + Amount, {suspending, Total + Amount}}.

handle_cast(Amount, Total) when is_integer(Total) -> {noreply, Total + Amount};
handle_cast(Amount, {suspending, Total}) ->
    erlang:yield(),
    {noreply, {suspending, Total + Amount}}.
