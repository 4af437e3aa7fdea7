package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/size"
)

// A flagSet is a flag.FlagSet with aliases, help in the order of definition,
// and flags on either side of the arguments.
type flagSet struct {
	set   *flag.FlagSet
	help  strings.Builder
	given map[string]string // It maps each flag's first name to its value as typed.
}

func newFlagSet(synopsis string) *flagSet {
	f := &flagSet{set: flag.NewFlagSet("", flag.ContinueOnError), given: map[string]string{}}
	f.set.SetOutput(io.Discard)
	f.help.WriteString(synopsis)
	return f
}

func (f *flagSet) heading(text string) { fmt.Fprintf(&f.help, "\n%s\n", text) }

// add defines a flag from a spelling such as "-i, --iterations N". One with no
// word for its value is a switch.
func (f *flagSet) add(spelling, help string, set func(string) error) {
	fmt.Fprintf(&f.help, "  %-29s %s\n", spelling, help)
	names, define := strings.Fields(spelling), f.set.BoolFunc
	if last := len(names) - 1; names[last][0] != '-' {
		names, define = names[:last], f.set.Func
	}
	for _, name := range names {
		define(strings.Trim(name, "-,"), help, func(value string) error {
			f.given[strings.Trim(names[0], "-,")] = value
			return set(value)
		})
	}
}

func (f *flagSet) has(name string) bool {
	_, given := f.given[name]
	return given
}

// parse returns the arguments that are not flags. If asked for help, it prints
// that and returns flag.ErrHelp.
func (f *flagSet) parse(args []string, stdout io.Writer) (rest []string, err error) {
	for {
		if err := f.set.Parse(args); errors.Is(err, flag.ErrHelp) {
			fmt.Fprint(stdout, f.help.String())
			return nil, err
		} else if err != nil {
			return nil, usageError{err}
		}
		if f.set.NArg() == 0 {
			return rest, nil
		}
		rest, args = append(rest, f.set.Arg(0)), f.set.Args()[1:]
	}
}

// addConfig defines the flags that fill a conn.Config.
func (f *flagSet) addConfig(c *conn.Config) {
	f.heading("This end's transport:")
	f.add("--mode auto|rdma|tcp", "rdma fails where auto would use TCP (rdma with a peer's address, else auto)",
		func(s string) error { return c.Mode.UnmarshalText([]byte(s)) })
	f.add("--device NAME[:PORT],...", "the RDMA devices to choose among (all of them)", text(&c.Device))
	f.add("--rails N", "the most ports that batches and large bodies are striped over (4)", number(&c.Rails, 1, 16))
	f.add("--spin DURATION|off", "how long a blocked call polls before it parks (adapts)", durationOrOff(&c.Spin))
	f.add("--eager-limit SIZE", "larger writes go by rendezvous", byteCount(&c.EagerLimit))
	f.add("--max-pinned SIZE", "the most memory to pin (follows the locked-memory limit)", byteCount(&c.MaxPinned))
	f.add("--traffic-class N", "RoCE's traffic class, 0 to 255", number(&c.TrafficClass, 0, math.MaxUint8))
	f.add("--path-timeout DURATION", "how long the RDMA path may be silent (1s; 30s if an end has --mode rdma)", duration(&c.PathTimeout))
	f.add("--rdma-port N", "the port on which to listen for RDMA (any free one)", number(&c.RDMAPort, 0, math.MaxUint16))
}

func text[T ~string](p *T) func(string) error {
	return func(s string) error {
		*p = T(s)
		return nil
	}
}

func boolean(p *bool) func(string) error {
	return func(s string) (err error) {
		*p, err = strconv.ParseBool(s)
		if err != nil {
			return errors.New("use true or false")
		}
		return nil
	}
}

func number(p *int, least, most int) func(string) error {
	return func(s string) (err error) {
		*p, err = strconv.Atoi(s)
		if err != nil || *p < least || *p > most {
			return fmt.Errorf("use a whole number from %d to %d", least, most)
		}
		return nil
	}
}

func byteCount[T int | int64](p *T) func(string) error {
	return func(s string) error {
		n, err := size.Parse(s)
		*p = T(n)
		if err == nil && (n == 0 || int64(*p) != n) {
			return fmt.Errorf("a size of %d bytes is out of range", n)
		}
		return err
	}
}

func duration(p *time.Duration) func(string) error {
	return func(s string) (err error) {
		*p, err = time.ParseDuration(s)
		if err != nil || *p <= 0 {
			return errors.New("use a positive time with its unit, such as 50us or 2s")
		}
		return nil
	}
}

// durationOrOff stores -1 for "off" and for any negative time. It does so for "0"
// too, since a zero field would choose the default.
func durationOrOff(p *time.Duration) func(string) error {
	return func(s string) error {
		if d, err := time.ParseDuration(s); err == nil && d <= 0 || s == "off" || s == "-1" {
			*p = -1
			return nil
		}
		if err := duration(p)(s); err != nil {
			return fmt.Errorf("%w, or off", err)
		}
		return nil
	}
}

// sizeRange reads MIN:MAX as the OSU benchmarks do: either may be left out, and
// a size alone is MAX.
func sizeRange(least, most *int) func(string) error {
	return func(s string) error {
		low, high, both := strings.Cut(s, ":")
		if !both {
			return byteCount(most)(s)
		}
		if low != "" {
			if err := byteCount(least)(low); err != nil {
				return err
			}
		}
		if high == "" {
			return nil
		}
		return byteCount(most)(high)
	}
}
