package main

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"time"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/soak"
	"github.com/verbline/verbline/internal/testbed"
)

// farewellSeed is no conversation's either. In a farewell the listener freezes its own
// process, and the dialler writes its last bytes and closes meanwhile.
const farewellSeed = 2

// freezeScript stops this process for a while.
func freezeScript(d time.Duration) string {
	return fmt.Sprintf("kill -STOP %d; sleep %.2f; kill -CONT %[1]d", os.Getpid(), d.Seconds())
}

// bidFarewells holds one farewell after another until ctx ends.
func (s *deviceSoak) bidFarewells(ctx, running context.Context, r *rand.Rand) {
	for s.host != 0 && s.calm > 0 && sleep(running, time.Duration(r.Int64N(int64(s.calm)))) {
		s.check(s.bidFarewell(ctx, soak.Size(r, 256<<10)))
	}
}

func (s *deviceSoak) bidFarewell(ctx context.Context, size int) error {
	c, _, err := s.dial(ctx)
	if err == nil {
		err = s.introduce(c, farewellSeed)
	}
	if err != nil {
		return err
	}
	sleep(ctx, s.calm/20) // The peer is likely to be frozen by then, and for as long again.
	if err := testbed.Send(c, size, size, size); err != nil {
		return fmt.Errorf("a farewell of %d bytes: %w", size, err)
	}
	return s.closeAndCount(c)
}

// closeAndCount counts a Close that sends a tail from a connection on RDMA.
func (s *deviceSoak) closeAndCount(c net.Conn) error {
	info, _ := conn.InfoOf(c)
	before, _ := conn.StatsOf(c)
	err := soak.Close(c)
	if after, _ := conn.StatsOf(c); info.RDMA && after.TCP.Bytes > before.TCP.Bytes {
		s.tails.Add(1)
	}
	return err
}

// answerFarewell knows the size from the end of the stream, and checks it by the bytes,
// whose seed it is.
func (s *deviceSoak) answerFarewell(c net.Conn) error {
	if err := s.shell(freezeScript(s.calm / 10)); err != nil {
		return err
	}
	if err := c.SetReadDeadline(time.Now().Add(s.stall)); err != nil {
		return err
	}
	got, err := io.ReadAll(c)
	if err == nil && len(got) == 0 {
		err = io.ErrUnexpectedEOF
	}
	if err == nil {
		_, err = testbed.NewStream(len(got)).Write(got)
	}
	if err != nil {
		return fmt.Errorf("a farewell, after %d bytes: %w", len(got), err)
	}
	s.bytes.Add(int64(len(got)))
	return nil
}
