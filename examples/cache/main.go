// Command cache runs a block store for many clients on one pinned mapping. The server
// only says which blocks hold a value. Its clients move them with PutBatch and GetBatch,
// so on RDMA the server's processor never touches the data.
//
//	go run ./examples/cache
//	go run ./examples/cache -clients 100 -mib 1024
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"sync"
	"time"

	"github.com/verbline/verbline/conn"
)

func main() {
	clients := flag.Int("clients", 4, "how many clients store and load at once")
	mib := flag.Int("mib", 2, "the size of the store, in MiB")
	flag.Parse()
	if err := run(os.Stdout, *clients, *mib); err != nil {
		log.Fatal(err)
	}
}

// run has every client store a value, and then load its neighbour's.
func run(out io.Writer, clients, mib int) error {
	const blocksPerMiB = 1 << 20 / blockSize
	blocks := mib * blocksPerMiB
	if mib < 1 || mib > 1<<20 || clients < 1 || clients > blocks {
		return fmt.Errorf("give a store of 1 MiB to 1 TiB, and 1 to %d clients for each MiB", blocksPerMiB)
	}
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()
	t := conn.Default()
	s, err := listen(ctx, t, "127.0.0.1:0", blocks)
	if err != nil {
		return err
	}
	defer s.Close()

	size := min(blocks/clients, 16) * blockSize // All the values fit, so none is evicted.
	all, memory := make([]*client, clients), make([]conn.Buffer, clients)
	for i := range all {
		if all[i], err = dial(ctx, t, s.Addr()); err != nil {
			return err
		}
		defer all[i].Close()
		if memory[i], err = t.Alloc(size); err != nil {
			return err
		}
		defer func() { _ = memory[i].Release() }()
	}

	err = together(clients, func(i int) error {
		copy(memory[i].Bytes(), sample(i, size))
		return all[i].Store(ctx, fmt.Sprint("value ", i), memory[i])
	})
	if err != nil {
		return err
	}
	err = together(clients, func(i int) error {
		neighbour := (i + 1) % clients
		n, err := all[i].Load(ctx, fmt.Sprint("value ", neighbour), memory[i])
		if err == nil && !bytes.Equal(memory[i].Bytes()[:n], sample(neighbour, size)) {
			err = fmt.Errorf("value %d is wrong", neighbour)
		}
		return err
	})
	if err != nil {
		return err
	}

	fmt.Fprintf(out, "%d clients each stored %d KiB, and loaded another's\n", clients, size>>10)
	switch info := all[0].Info(); {
	case info.RDMA:
		fmt.Fprintf(out, "%s moved %d KiB to and from the server's memory\n", info.Device, t.Stats().Total.OneSided.Bytes>>10)
	case info.SharedMemory:
		fmt.Fprintln(out, "over shared memory")
	default:
		fmt.Fprintf(out, "over TCP: %v\n", info.Fallback)
	}
	return nil
}

// sample returns bytes that differ for each seed.
func sample(seed, size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(b) // It never fails.
	return b
}

// together calls f for 0 to n-1, all at once.
func together(n int, f func(i int) error) error {
	var running sync.WaitGroup
	errs := make([]error, n)
	for i := range errs {
		running.Go(func() { errs[i] = f(i) })
	}
	running.Wait()
	return errors.Join(errs...)
}
