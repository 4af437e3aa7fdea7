// Command rpc runs a small RPC service whose callers share one connection. Requests and
// replies are small messages with ids and deadlines. The bulk goes by GetBatch and PutBatch,
// because messages stay in order, and a large one holds up every reply behind it.
//
//	go run ./examples/rpc
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"github.com/verbline/verbline/conn"
)

const (
	volumeSize = 16 << 20
	recordSize = 256 << 10
)

func main() {
	if err := run(os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(out io.Writer) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	t := conn.Default()
	s, err := listen(t, "127.0.0.1:0", volumeSize)
	if err != nil {
		return err
	}
	defer s.Close()
	c, err := dial(ctx, t, s.Addr(), 2*recordSize)
	if err != nil {
		return err
	}
	defer c.Close()

	reply, err := c.Echo(ctx, []byte("hello"))
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "echo: %s\n", reply)

	hurried, stop := context.WithTimeout(ctx, 20*time.Millisecond)
	defer stop()
	fmt.Fprintf(out, "a slow call timed out: %v\n", errors.Is(c.Sleep(hurried, time.Hour), context.DeadlineExceeded))

	// The record is stored in two pieces, and read back into the other half of the memory.
	const half = recordSize / 2
	record, readBack := c.Memory()[:recordSize], c.Memory()[recordSize:]
	copy(record, bytes.Repeat([]byte("verbline"), recordSize/8))
	if err := c.Write(ctx, extent{memory: 0, volume: 8 << 20, size: half}, extent{memory: half, volume: 4096, size: half}); err != nil {
		return err
	}
	if err := c.Read(ctx, extent{memory: recordSize, volume: 8 << 20, size: half}, extent{memory: recordSize + half, volume: 4096, size: half}); err != nil {
		return err
	}
	fmt.Fprintf(out, "the record came back: %v\n", bytes.Equal(record, readBack))

	switch info := c.conn.Info(); {
	case info.RDMA:
		fmt.Fprintf(out, "%s moved %d bytes by itself\n", info.Device, t.Stats().Total.OneSided.Bytes)
	case info.SharedMemory:
		fmt.Fprintln(out, "over shared memory")
	default:
		fmt.Fprintf(out, "over TCP: %v\n", info.Fallback)
	}
	return nil
}
