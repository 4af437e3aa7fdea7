// Command peer is one end of a stream and two message connections, on which it
// exchanges checked data with another peer. It is built from every release, so it
// may use only the public API of the oldest, except in files whose build tags leave
// out the releases that lack a call.
//
//	peer [FLAG...] listen HOST
//	peer [FLAG...] dial STREAM-ADDRESS MESSAGE-ADDRESS
//
// A listener first prints its two addresses on one line. Once connected, a peer
// prints a [status.Peer] as a line of JSON. Then, for each line of its input, it
// runs one round of traffic and prints its status again. At the end of its input it
// closes the connections. Wrong data or an unexpected error makes it exit with 1.
package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"os"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/compat/status"
)

func main() {
	var config conn.Config
	flag.TextVar(&config.Mode, "mode", conn.Auto, "auto, rdma or tcp")
	flag.StringVar(&config.Device, "device", "", "the RDMA device")
	flag.IntVar(&config.RDMAPort, "rdma-port", 0, "the port on which to listen for RDMA")
	flag.Parse()
	log.SetFlags(0)
	// The Transport is never closed: a program may exit right after its connections' Close.
	transport, err := conn.NewTransport(config)
	if err == nil {
		err = run(context.Background(), transport, flag.Args())
	}
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, transport *conn.Transport, args []string) error {
	var conns connections
	var err error
	switch {
	case len(args) == 2 && args[0] == "listen":
		conns, err = listen(transport, args[1])
	case len(args) == 3 && args[0] == "dial":
		conns, err = dial(ctx, transport, args[1], args[2])
	default:
		err = errors.New("give listen and a host, or dial and two addresses")
	}
	if err != nil {
		return err
	}

	stream := streamEnd{conns.stream, conns.side}
	messages := messageEnd{transport, conns.messages, conns.side}
	windows, err := newWindowEnd(ctx, transport, conns.windows, conns.side)
	if err != nil {
		return fmt.Errorf("exposing a window: %w", err)
	}
	input, output := bufio.NewScanner(os.Stdin), json.NewEncoder(os.Stdout)
	for round := 0; ; round++ {
		if err := output.Encode(conns.status(windows)); err != nil {
			return err
		}
		if !input.Scan() {
			return together(stream.close, func() error { return messages.close(ctx) }, func() error { return windows.close(ctx) })
		}
		err := together(
			func() error { return stream.exchange(round) },
			func() error { return messages.exchange(ctx, round) },
			func() error { return windows.exchange(ctx, round) })
		if err != nil {
			return fmt.Errorf("round %d: %w", round, err)
		}
	}
}

// together runs the functions at once. It returns at the first error, since the
// others may then wait for ever.
func together(functions ...func() error) error {
	results := make(chan error, len(functions))
	for _, f := range functions {
		go func() { results <- f() }()
	}
	for range functions {
		if err := <-results; err != nil {
			return err
		}
	}
	return nil
}

// connections are this side's ends.
type connections struct {
	side              side
	stream            net.Conn
	messages, windows *conn.MessageConn
}

func listen(transport *conn.Transport, host string) (connections, error) {
	c := connections{side: listener}
	streams, err := transport.Listen("tcp", net.JoinHostPort(host, "0"))
	if err != nil {
		return c, err
	}
	messages, err := transport.ListenMessages("tcp", net.JoinHostPort(host, "0"))
	if err != nil {
		return c, err
	}
	fmt.Println(streams.Addr(), messages.Addr())
	if c.stream, err = streams.Accept(); err != nil {
		return c, err
	}
	if c.messages, err = messages.Accept(); err != nil {
		return c, err
	}
	// Handshakes may finish out of order, so the dialler waits for this before it dials again.
	if err := c.messages.Send(context.Background(), []byte("accepted")); err != nil {
		return c, err
	}
	c.windows, err = messages.Accept()
	return c, err
}

func dial(ctx context.Context, transport *conn.Transport, streamAddress, messageAddress string) (connections, error) {
	c := connections{side: dialler}
	var err error
	if c.stream, err = transport.DialContext(ctx, "tcp", streamAddress); err != nil {
		return c, err
	}
	if c.messages, err = transport.DialMessages(ctx, "tcp", messageAddress); err != nil {
		return c, err
	}
	if err := expectMessage(ctx, c.messages, []byte("accepted")); err != nil {
		return c, err
	}
	c.windows, err = transport.DialMessages(ctx, "tcp", messageAddress)
	return c, err
}

func (c connections) status(windows *windowEnd) status.Peer {
	info, _ := conn.InfoOf(c.stream) // Both calls know every connection of a Transport.
	stats, _ := conn.StatsOf(c.stream)
	return status.Peer{
		Stream:       describe(info, stats),
		Messages:     describe(c.messages.Info(), c.messages.Stats()),
		Windows:      describe(c.windows.Info(), c.windows.Stats()),
		RepeatedPuts: windows.repeatedPuts,
		Batches:      windows.batches,
	}
}

func describe(info conn.Info, stats conn.ConnStats) status.Conn {
	c := status.Conn{
		RDMA: info.RDMA, Device: info.Device, Failovers: stats.Failovers,
		Eager: stats.Eager.Bytes, Rendezvous: stats.Rendezvous.Bytes, Direct: stats.Direct.Bytes,
		OneSided: stats.OneSided.Bytes, TCP: stats.TCP.Bytes,
	}
	if info.Fallback != nil {
		c.Fallback = info.Fallback.Error()
	}
	return c
}
