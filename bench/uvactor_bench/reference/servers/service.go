// The application logic and the listener that the net/http and fasthttp servers share.
package main

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"io"
	"log"
	"net"
	"os"
	"sync"
)

const (
	routeCount       = 1000
	streamChunkCount = 64
)

var (
	largeBody   = bytes.Repeat([]byte("0123456789abcdef"), 6400)
	streamChunk = bytes.Repeat([]byte("0123456789abcdef"), 64)
)

type user struct {
	ID    string `json:"id"`
	Query string `json:"q"`
	Agent string `json:"agent"`
}

type order struct {
	Customer string `json:"customer"`
	Items    []struct {
		Sku      string `json:"sku"`
		Quantity int    `json:"quantity"`
		Cents    int    `json:"cents"`
	} `json:"items"`
}

type receipt struct {
	Customer string `json:"customer"`
	Total    int    `json:"total"`
}

func (o *order) createReceipt() receipt {
	total := 0
	for _, item := range o.Items {
		total += item.Quantity * item.Cents
	}
	return receipt{o.Customer, total}
}

type stockLevel struct {
	Sku   string `json:"sku"`
	Level int    `json:"level"`
}

var inventory = struct {
	sync.Mutex
	levels      map[string]int
	lookupCount int
}{levels: map[string]int{"anvil": 12, "rope": 40}}

func getStockLevel(sku string) stockLevel {
	inventory.Lock()
	defer inventory.Unlock()
	inventory.lookupCount++
	return stockLevel{sku, inventory.levels[sku]}
}

// One pipelined connection: a line per request, and replies in request order.
var backend struct {
	sync.Mutex
	connection     net.Conn
	pendingReplies chan chan string
}

var replyChannels = sync.Pool{New: func() any { return make(chan string, 1) }}

func connectBackend(port string) {
	connection, err := net.Dial("tcp", "127.0.0.1:"+port)
	checkError(err)
	backend.connection, backend.pendingReplies = connection, make(chan chan string, 1<<16)
	go func() {
		for lines := bufio.NewScanner(connection); lines.Scan(); {
			<-backend.pendingReplies <- lines.Text()
		}
	}()
}

func sendBackendRequest(key string) string {
	reply := replyChannels.Get().(chan string)
	defer replyChannels.Put(reply)
	backend.Lock()
	backend.pendingReplies <- reply
	_, err := backend.connection.Write([]byte(key + "\n"))
	backend.Unlock()
	checkError(err)
	return <-reply
}

// A 64 KiB message fits one read. The pool saves an allocation for each short-lived connection.
var buffers = sync.Pool{New: func() any { return new([64 << 10]byte) }}

// discardBody returns the size of a body. io.Discard would read it 8 KiB at a time.
func discardBody(body io.Reader) (total int) {
	buffer := buffers.Get().(*[64 << 10]byte)
	defer buffers.Put(buffer)
	for {
		size, err := body.Read(buffer[:])
		total += size
		if err != nil {
			return total
		}
	}
}

// openListener parses the arguments MODE PORT. Go uses the system's maximum backlog.
func openListener() (string, net.Listener) {
	if port := os.Getenv("BENCH_BACKEND_PORT"); port != "" {
		connectBackend(port)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:"+os.Args[2])
	checkError(err)
	if os.Args[1] == "tls" {
		pair, err := tls.LoadX509KeyPair(os.Getenv("BENCH_CERTIFICATE_FILE"), os.Getenv("BENCH_KEY_FILE"))
		checkError(err)
		listener = tls.NewListener(listener, &tls.Config{Certificates: []tls.Certificate{pair}})
	}
	return os.Args[1], listener
}

func checkError(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
