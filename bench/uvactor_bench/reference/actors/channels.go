// The actor workloads as goroutines and channels, on one thread. The sizes are those of rounds.py.
package main

import (
	"fmt"
	"log"
	"math"
	"os"
	"runtime"
	"strconv"
	"sync"
	"time"
)

const (
	ringSize             = 503
	suspendingActorCount = 100
	seconds              = 1.0
	idleActorCount       = 40_000
	minIdleActorCount    = 10_000
)

type message struct {
	amount int
	reply  chan<- int // nil for a tell
}

func runCounter(mailbox <-chan message, suspends bool) {
	total := 0
	for m := range mailbox {
		if suspends {
			runtime.Gosched()
		}
		total += m.amount
		if m.reply != nil {
			m.reply <- total
		}
	}
}

func startCounter(capacity int, suspends bool) chan<- message {
	mailbox := make(chan message, capacity)
	go runCounter(mailbox, suspends)
	return mailbox
}

// A caller keeps one reply channel for all its calls.
type caller chan int

func (c caller) sendRequest(mailbox chan<- message, amount int) int {
	mailbox <- message{amount, c}
	return <-c
}

func (c caller) callRepeatedly(mailbox chan<- message, count int) (total int) {
	for i := 0; i < count; i++ {
		total = c.sendRequest(mailbox, 1)
	}
	return total
}

var mainCaller = make(caller, 1)

func checkResult(actual, expected int) {
	if actual != expected {
		log.Fatalf("the workload returned %d, expected %d", actual, expected)
	}
}

// Each setUp function starts a workload's goroutines, and returns a function that runs count operations.

func setUpRing(count int) func() {
	lastIndexes := make(chan int)
	nodes := make([]chan int, ringSize)
	for index := range nodes {
		nodes[index] = make(chan int)
	}
	for index := range nodes {
		go func(index int, mailbox <-chan int, successor chan<- int) {
			for hops := range mailbox {
				if hops > 0 {
					successor <- hops - 1
				} else {
					lastIndexes <- index
				}
			}
		}(index, nodes[index], nodes[(index+1)%ringSize])
	}
	return func() {
		nodes[0] <- count
		checkResult(<-lastIndexes, count%ringSize)
	}
}

func setUpTell(count int) func() {
	mailbox, expected := startCounter(count, false), 0
	return func() {
		for i := 0; i < count; i++ {
			mailbox <- message{amount: 1}
		}
		expected += count
		checkResult(mainCaller.sendRequest(mailbox, 0), expected)
	}
}

func setUpAsk(count int) func() {
	mailbox, expected := startCounter(0, false), 0
	return func() {
		expected += count
		checkResult(mainCaller.callRepeatedly(mailbox, count), expected)
	}
}

func setUpAskBetween(count int) func() {
	callerMailbox, expected := make(chan message), 0
	go func() {
		target, inner := startCounter(0, false), make(caller, 1)
		for m := range callerMailbox {
			m.reply <- inner.callRepeatedly(target, m.amount)
		}
	}()
	return func() {
		expected += count
		checkResult(mainCaller.sendRequest(callerMailbox, count), expected)
	}
}

func setUpSuspend(count int) func() {
	perActor, expected := count/suspendingActorCount, 0
	mailboxes := make([]chan<- message, suspendingActorCount)
	for i := range mailboxes {
		mailboxes[i] = startCounter(perActor, true)
	}
	return func() {
		for i := 0; i < perActor; i++ {
			for _, mailbox := range mailboxes {
				mailbox <- message{amount: 1}
			}
		}
		total := 0
		for _, mailbox := range mailboxes {
			total += mainCaller.sendRequest(mailbox, 0)
		}
		expected += count
		checkResult(total, expected)
	}
}

func setUpSpawn(count int) func() {
	return func() {
		var running sync.WaitGroup
		running.Add(count)
		mailboxes := make([]chan message, count)
		for i := range mailboxes {
			mailboxes[i] = make(chan message)
			go func(mailbox <-chan message) {
				defer running.Done()
				runCounter(mailbox, false)
			}(mailboxes[i])
		}
		total := 0
		for _, mailbox := range mailboxes {
			total += mainCaller.sendRequest(mailbox, 1)
		}
		checkResult(total, count)
		for _, mailbox := range mailboxes {
			close(mailbox)
		}
		running.Wait()
	}
}

func measureRate(workload func(int) func(), count int, duration float64) float64 {
	round := workload(count)
	round()
	start := time.Now()
	for operationCount := count; ; operationCount += count {
		round()
		if elapsed := time.Since(start).Seconds(); elapsed >= duration {
			return float64(operationCount) / elapsed
		}
	}
}

func getBytesInUse() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapInuse + stats.StackInuse)
}

func measureMemory(count int) float64 {
	before := getBytesInUse()
	mailboxes := make([]chan<- message, count)
	for i := range mailboxes {
		mailboxes[i] = startCounter(0, false)
		checkResult(mainCaller.sendRequest(mailboxes[i], 1), 1)
	}
	defer runtime.KeepAlive(mailboxes)
	return (getBytesInUse() - before) / float64(count)
}

func main() {
	runtime.GOMAXPROCS(1)
	name := os.Args[1]
	scale, err := strconv.ParseFloat(os.Args[2], 64)
	if err != nil {
		log.Fatal(err)
	}
	if name == "memory" {
		count := int(math.Max(minIdleActorCount, idleActorCount*scale))
		fmt.Printf("{\"memory\": %f}\n", measureMemory(count))
		return
	}
	workload, known := map[string]struct {
		setUp func(int) func()
		count int
	}{
		"ring":        {setUpRing, 10_000},
		"tell":        {setUpTell, 10_000},
		"ask":         {setUpAsk, 2_000},
		"ask_between": {setUpAskBetween, 2_000},
		"suspend":     {setUpSuspend, 10_000},
		"spawn":       {setUpSpawn, 1_000},
	}[name]
	if !known {
		log.Fatalf("no workload is named %q", name)
	}
	fmt.Printf("{\"rate\": %f}\n", measureRate(workload.setUp, workload.count, seconds*scale))
}
