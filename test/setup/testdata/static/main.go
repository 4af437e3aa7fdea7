// Static prints why it cannot dial with RDMA. A test links it statically.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/verbline/verbline/conn"
)

func main() {
	transport, err := conn.NewTransport(conn.Config{Mode: conn.RequireRDMA})
	if err != nil {
		log.Fatal(err)
	}
	l, err := conn.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	_, err = transport.DialContext(context.Background(), "tcp", l.Addr().String())
	var why *conn.FallbackError
	if !errors.As(err, &why) {
		log.Fatalf("the dial gave %v", err)
	}
	fmt.Printf("%s: %v\n", why.Reason, why)
}
