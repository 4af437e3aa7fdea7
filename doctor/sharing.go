package doctor

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/verbline/verbline/conn"
)

const (
	// sharingBytes is enough to need a large ring, and to go round it.
	sharingBytes  = 1 << 20
	sharingWithin = 10 * time.Second
)

// sharing moves checked data through shared memory. Its lack is worth a warning only to a
// program that asks for it, and never changes what the report says of RDMA.
func (e *exam) sharing(ctx context.Context) {
	asked, err := e.tryShared(ctx)
	switch {
	case err == nil && asked:
		e.pass(checkSharing, "", "checked data crossed shared memory")
	case err == nil:
		e.pass(checkSharing, "", "checked data crossed shared memory; VERBLINE_SHARED_MEMORY=1 at both ends would use it on this host")
	case asked:
		e.warn(checkSharing, "", noSharedMemory(), err.Error())
	default:
		e.skip("it is not asked for, and would not work: "+err.Error(), checkSharing)
	}
}

// tryShared also reports whether the program's own settings switch shared memory on.
func (e *exam) tryShared(ctx context.Context) (asked bool, err error) {
	asked = e.cfg.SharedMemory || switchedOn("VERBLINE_SHARED_MEMORY")
	ctx, cancel := context.WithTimeout(ctx, sharingWithin)
	defer cancel()
	t, err := e.transport(conn.Config{Mode: e.ownMode, SharedMemory: true, LazyRDMA: true, PathTimeout: pathTimeout})
	if err != nil {
		return asked, err
	}
	defer t.Close()
	p, err := connectToSelf(ctx, t, true)
	if err != nil {
		return asked, err
	}
	if info := p.client.info(); !info.SharedMemory {
		return asked, info.SharedMemoryFallback
	}

	sent, got := make([]byte, sharingBytes), make([]byte, sharingBytes)
	_, _ = io.ReadFull(rand.Reader, sent) // It never fails.
	sendErr := make(chan error, 1)
	go func() { sendErr <- p.client.messages.Send(ctx, sent) }()
	_, err = p.server.messages.ReceiveInto(ctx, got)
	if err = cmp.Or(<-sendErr, err); err == nil && !bytes.Equal(sent, got) {
		err = errors.New("the data that crossed shared memory arrived wrong")
	}
	return asked, err
}

// switchedOn reads a variable whose value NewTransport has checked.
func switchedOn(name string) bool {
	return slices.Contains([]string{"1", "true", "yes", "on"}, strings.ToLower(strings.TrimSpace(os.Getenv(name))))
}
