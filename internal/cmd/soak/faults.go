package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"strings"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/testbed"
)

// removing allows one removal at a time, since librdmacm never lets go of a host's
// last device.
var removing sync.Mutex

// causeFaults causes one fault after another until ctx ends, and mends each.
func (s *deviceSoak) causeFaults(ctx context.Context, r *rand.Rand) {
	links := s.links()
	if !s.guest || len(links) == 0 || s.calm <= 0 {
		return
	}
	// Short outages cause no failover, and long ones outlast the first attempt to return.
	upTo := func(most time.Duration) time.Duration { return time.Duration(r.Int64N(int64(most)) + 1) }
	for sleep(ctx, upTo(s.calm)) {
		freeze := testbed.Fault{Name: "freeze", Mend: ":", Cause: freezeScript(upTo(s.calm/10 + 1))}
		link := links[r.IntN(len(links))]
		drop := link.Drop(s.port + 1)
		faults := []testbed.Fault{drop, drop, link.Remove(), link.Remove(), link.Lose(), freeze}
		if s.rails && s.host != 0 {
			faults = append(faults, link.Isolate(), link.Down()) // On the first rail these take the sockets too.
		}
		fault := faults[r.IntN(len(faults))]
		fault.Name += " of " + link.Device
		if !s.check(s.inflict(ctx, fault, upTo(s.calm/5+1), strings.Contains(fault.Cause+fault.Mend, link.Remove().Cause))) {
			return
		}
	}
}

// links returns the guest's links that this soak uses. Its sockets run over the first.
func (s *deviceSoak) links() (links []testbed.GuestLink) {
	for device := range strings.SplitSeq(s.device, ",") {
		if link, known := testbed.LinkOf(device); known {
			links = append(links, link)
		}
	}
	return links
}

func (s *deviceSoak) inflict(ctx context.Context, fault testbed.Fault, lasts time.Duration, removal bool) error {
	if removal {
		removing.Lock()
		defer removing.Unlock()
	}
	began := time.Now()
	if err := s.shell(fault.Cause); err != nil {
		return err
	}
	s.log.Printf("%s: %s took %v, and lasts %v", s.device, fault.Name, time.Since(began).Round(time.Millisecond), lasts.Round(time.Millisecond))
	sleep(ctx, lasts)
	return s.shell(fault.Mend)
}

func (o options) shell(script string) error {
	done := make(chan error, 1)
	go func() {
		out, err := exec.Command("sh", "-ec", script).CombinedOutput()
		if err != nil {
			err = fmt.Errorf("%s: %w: %s", script, err, out)
		}
		done <- err
	}()
	select {
	case err := <-done:
		return err
	case <-time.After(o.stall): // A removal that waits for this process cannot be killed.
		return fmt.Errorf("%s: not done after %v", script, o.stall)
	}
}
