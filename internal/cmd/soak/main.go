// Soak holds random conversations over RDMA for a long time, and checks every byte.
// Beside them it makes visits: runs of batches on a pinned store that connections share.
// In a guest it also causes faults. scripts/soak runs it between two guests, each
// of which dials the other; anywhere else it dials itself.
//
// The seed decides the conversations and the faults, though not how they
// interleave.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"runtime"
	"runtime/pprof"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/rdma"
)

type options struct {
	devices  []string
	duration time.Duration
	seed     uint64
	conns    int
	calm     time.Duration
	stall    time.Duration
	port     int
	rails    bool // The one item of devices is a list, and connections move among its devices.

	guest bool // The soak runs in a guest, and so may cause faults.
	host  int  // It is 1 or 2 in a pair of guests, and otherwise 0.
}

func parse(args []string, out io.Writer) (options, error) {
	o := options{guest: os.Getenv("VERBLINE_TEST_GUEST") == "1"}
	if o.guest {
		o.host, _ = strconv.Atoi(os.Getenv("VERBLINE_TEST_HOST"))
	}
	flags := flag.NewFlagSet("soak", flag.ContinueOnError)
	flags.SetOutput(out)
	devices := flags.String("devices", os.Getenv("VERBLINE_TEST_DEVICES"), "the devices to soak at once, such as rxe0,siw0")
	flags.DurationVar(&o.duration, "for", time.Minute, "how long to begin new conversations")
	flags.Uint64Var(&o.seed, "seed", 1, "decides the conversations and the faults")
	flags.IntVar(&o.conns, "conns", 8, "conversations at once, dialled by each host on each device, beside half as many visits")
	flags.DurationVar(&o.calm, "calm", 40*time.Second, "the longest time between a device's faults, in a guest; 0 for no faults")
	flags.DurationVar(&o.stall, "stall", 2*time.Minute, "how long anything may go without progress")
	flags.BoolVar(&o.rails, "rails", false, "soak the devices as rails of the same connections; a pair of guests makes its second cable RoCE for that")
	flags.IntVar(&o.port, "port", 7700, "the first of three TCP ports for each device")
	if err := flags.Parse(args); err != nil {
		return o, err
	}
	if *devices == "" || flags.NArg() > 0 || o.conns < 1 {
		flags.Usage()
		return o, errors.New("give -devices, at least one conversation, and nothing but flags")
	}
	switch {
	case o.rails && o.host != 0:
		o.devices = []string{"rxe0,rxe1"}
	case o.rails:
		o.devices = []string{*devices}
	default:
		o.devices = strings.Split(*devices, ",")
	}
	return o, nil
}

func main() {
	if err := run(os.Args[1:], os.Stdout); err != nil {
		fmt.Println("soak:", err)
		os.Exit(1)
	}
}

// run returns at the first failure, once every fault has been mended.
func run(args []string, out io.Writer) error {
	o, err := parse(args, out)
	if err != nil {
		return err
	}
	if !o.rails || o.host == 0 {
		return o.soak(out)
	}
	second := testbed.SecondRail()
	if err := o.shell(second.Cause); err != nil {
		return err
	}
	return errors.Join(o.soak(out), o.shell(second.Mend))
}

func (o options) soak(out io.Writer) error {
	logger := log.New(out, "", log.Ltime)
	logger.Printf("seed %d, for %v", o.seed, o.duration)
	goroutines := runtime.NumGoroutine()

	ctx, fail := context.WithCancelCause(context.Background())
	defer fail(nil)
	var soaks sync.WaitGroup
	var dump sync.Once
	for i, device := range o.devices {
		s := newDeviceSoak(o, i, logger, func(err error) {
			dump.Do(func() { _ = pprof.Lookup("goroutine").WriteTo(out, 1) })
			// One host's failure causes the other's, so the time shows which came first.
			fail(fmt.Errorf("%s: %s, seed %d: %w", time.Now().Format("15:04:05.000"), device, o.seed, err))
		})
		soaks.Go(func() { s.run(ctx) })
	}
	soaks.Wait()
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}

	for began := time.Now(); ; time.Sleep(100 * time.Millisecond) {
		pinned, _ := rdma.System().Pinned()
		left := runtime.NumGoroutine() - goroutines
		if pinned == 0 && left <= 0 {
			logger.Print("ok: all data arrived, and nothing is left")
			return nil
		}
		if time.Since(began) > o.stall {
			_ = pprof.Lookup("goroutine").WriteTo(out, 1)
			return fmt.Errorf("%d pinned bytes and %d goroutines were left", pinned, left)
		}
	}
}
