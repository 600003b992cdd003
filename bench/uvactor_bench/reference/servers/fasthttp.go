// The reference application on fasthttp, which has no router. Build it together with service.go.
// Arguments: http|routes|tls PORT
package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"strconv"
	"time"

	"github.com/valyala/fasthttp"
)

// The routes that end in a parameter, by the prefix before it.
var routesByPrefix = map[string]func(*fasthttp.RequestCtx, string){
	"/backend/": func(ctx *fasthttp.RequestCtx, key string) { writeText(ctx, sendBackendRequest(key)) },
	"/stock/":   func(ctx *fasthttp.RequestCtx, sku string) { writeJSON(ctx, getStockLevel(sku)) },
	"/users/": func(ctx *fasthttp.RequestCtx, id string) {
		writeJSON(ctx, user{id, string(ctx.QueryArgs().Peek("q")), string(ctx.UserAgent())})
	},
}

func main() {
	mode, listener := openListener()
	for index := 0; mode == "routes" && index < routeCount; index++ {
		routesByPrefix[fmt.Sprintf("/api/r%d/", index)] = writeText
	}
	server := fasthttp.Server{
		Handler:               routeRequest,
		NoDefaultServerHeader: true,
		NoDefaultContentType:  true,
		StreamRequestBody:     true,
	}
	checkError(server.Serve(listener))
}

func routeRequest(ctx *fasthttp.RequestCtx) {
	switch path := ctx.Path(); {
	case ctx.IsPost() && string(path) == "/orders":
		var posted order
		if err := json.Unmarshal(ctx.PostBody(), &posted); err != nil {
			ctx.Error(err.Error(), fasthttp.StatusBadRequest)
			return
		}
		writeJSON(ctx, posted.createReceipt())
	case ctx.IsPost() && string(path) == "/upload":
		writeText(ctx, strconv.Itoa(discardBody(ctx.RequestBodyStream())))
	case !ctx.IsGet():
		ctx.SetStatusCode(fasthttp.StatusMethodNotAllowed)
	case string(path) == "/" || string(path) == "/async":
	case string(path) == "/timer":
		time.Sleep(time.Millisecond)
	case string(path) == "/large":
		ctx.SetContentType("application/octet-stream")
		ctx.Response.SetBodyRaw(largeBody)
	case string(path) == "/stream":
		ctx.SetContentType("application/octet-stream")
		ctx.SetBodyStreamWriter(func(w *bufio.Writer) {
			for index := 0; index < streamChunkCount; index++ {
				w.Write(streamChunk)
			}
		})
	default:
		parameterIndex := bytes.LastIndexByte(path, '/') + 1
		if handler := routesByPrefix[string(path[:parameterIndex])]; handler != nil {
			handler(ctx, string(path[parameterIndex:]))
		} else {
			ctx.NotFound()
		}
	}
}

func writeText(ctx *fasthttp.RequestCtx, text string) {
	ctx.SetContentType("text/plain; charset=utf-8")
	ctx.SetBodyString(text)
}

func writeJSON(ctx *fasthttp.RequestCtx, value any) {
	body, _ := json.Marshal(value)
	ctx.SetContentType("application/json")
	ctx.Response.SetBodyRaw(body)
}
