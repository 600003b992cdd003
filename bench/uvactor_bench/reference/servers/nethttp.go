// The reference application on Go's net and net/http. Build it together with service.go.
// Arguments: echo|http|routes|tls|http2 PORT
package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"sync"
	"time"
)

// A ResponseWriter buffers only 4 KiB, which would cost a system call for every four streamed chunks.
var streamWriters = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, 64<<10) }}

func main() {
	mode, listener := openListener()
	if mode != "echo" {
		server := http.Server{Handler: createRouter(mode)}
		if mode == "http2" {
			server.Protocols = new(http.Protocols)
			server.Protocols.SetUnencryptedHTTP2(true)
		}
		checkError(server.Serve(listener))
	}
	for {
		connection, err := listener.Accept()
		checkError(err)
		go echoData(connection)
	}
}

func echoData(connection net.Conn) {
	defer connection.Close()
	buffer := buffers.Get().(*[64 << 10]byte)
	defer buffers.Put(buffer)
	for {
		size, err := connection.Read(buffer[:])
		if err != nil {
			return
		}
		if _, err := connection.Write(buffer[:size]); err != nil {
			return
		}
	}
}

func createRouter(mode string) http.Handler {
	mux := http.NewServeMux()
	sendEmptyBody := func(http.ResponseWriter, *http.Request) {}
	mux.HandleFunc("GET /{$}", sendEmptyBody)
	mux.HandleFunc("GET /async", sendEmptyBody)
	mux.HandleFunc("GET /timer", func(http.ResponseWriter, *http.Request) { time.Sleep(time.Millisecond) })
	mux.HandleFunc("GET /backend/{key}", func(w http.ResponseWriter, r *http.Request) {
		writeText(w, sendBackendRequest(r.PathValue("key")))
	})
	mux.HandleFunc("GET /users/{id}", func(w http.ResponseWriter, r *http.Request) {
		writeJSON(w, user{r.PathValue("id"), r.URL.Query().Get("q"), r.UserAgent()})
	})
	mux.HandleFunc("POST /orders", func(w http.ResponseWriter, r *http.Request) {
		var posted order
		if err := json.NewDecoder(r.Body).Decode(&posted); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		writeJSON(w, posted.createReceipt())
	})
	mux.HandleFunc("GET /stock/{sku}", func(w http.ResponseWriter, r *http.Request) {
		writeJSON(w, getStockLevel(r.PathValue("sku")))
	})
	mux.HandleFunc("GET /large", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/octet-stream")
		w.Header().Set("Content-Length", strconv.Itoa(len(largeBody)))
		w.Write(largeBody)
	})
	mux.HandleFunc("GET /stream", func(w http.ResponseWriter, r *http.Request) {
		// No Flush between chunks: the other servers may also coalesce chunks that are ready together.
		w.Header().Set("Content-Type", "application/octet-stream")
		writer := streamWriters.Get().(*bufio.Writer)
		defer streamWriters.Put(writer)
		writer.Reset(w)
		for range streamChunkCount {
			writer.Write(streamChunk)
		}
		writer.Flush()
	})
	mux.HandleFunc("POST /upload", func(w http.ResponseWriter, r *http.Request) {
		writeText(w, strconv.Itoa(discardBody(r.Body)))
	})
	for index := 0; mode == "routes" && index < routeCount; index++ {
		mux.HandleFunc(fmt.Sprintf("GET /api/r%d/{id}", index), func(w http.ResponseWriter, r *http.Request) {
			writeText(w, r.PathValue("id"))
		})
	}
	return mux
}

func writeText(w http.ResponseWriter, text string) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	io.WriteString(w, text)
}

func writeJSON(w http.ResponseWriter, value any) {
	body, _ := json.Marshal(value)
	w.Header().Set("Content-Type", "application/json")
	w.Write(body)
}
