package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/verbline/verbline/bench"
	"github.com/verbline/verbline/conn"
)

func benchmarkCommand(b bench.Benchmark) command {
	return command{b.Name, b.Summary, func(args []string, stdout, stderr io.Writer) error {
		o, err := parseOptions(b, args, stdout)
		if err != nil {
			return err
		}
		ctx, cancel := whileParentLives()
		defer cancel()
		switch {
		case o.listen != "":
			return serve(ctx, o, stdout, stderr)
		case o.peer != "":
			return measure(ctx, o, o.peer, o.perProcess, stdout)
		}
		return measureLocally(ctx, o, stdout)
	}}
}

// listening starts the line that tells a parent process, or a script, the listener's address.
const listening = "listening on "

func serve(ctx context.Context, o *options, stdout, stderr io.Writer) error {
	t, err := conn.NewTransport(o.config)
	if err != nil {
		return err
	}
	defer t.Close()
	l, err := t.Listen("tcp", o.listen)
	if err != nil {
		return err
	}
	fmt.Fprintf(stdout, "%s%s\n", listening, l.Addr())
	err = bench.Serve(ctx, t, l, func(v bench.Visit) {
		if v.Err == nil {
			fmt.Fprintf(stdout, "%s: served %s\n", v.Client, v.Benchmark)
		} else if !errors.Is(v.Err, context.Canceled) {
			fmt.Fprintf(stderr, "%s: %v\n", v.Client, v.Err)
		}
	})
	if ctx.Err() != nil {
		return nil
	}
	return err
}

// measure runs each pass against the listener at address, with that many ranks in this process.
func measure(ctx context.Context, o *options, address string, ranks int, stdout io.Writer) error {
	out := newPrinter(o, stdout)
	var curves []curve
	for _, p := range o.passes() {
		var rows curve
		err := p.run(ctx, address, ranks, func(row bench.Row) error {
			if len(p.accepted) > 0 && !slices.Contains(p.accepted, row.Transport) {
				return fmt.Errorf("the run is on %s%s%s; without --compare, --mode auto allows that", strings.ToUpper(row.Transport), fallbackNote(row), sharingNote(row))
			}
			rows = append(rows, row)
			return out(row, len(rows) == 1)
		})
		if err != nil {
			return err
		}
		curves = append(curves, rows)
	}
	if o.compare && !o.json && !o.csv {
		if err := printComparison(stdout, o.benchmark, curves); err != nil {
			return err
		}
	}
	if o.svg == "" {
		return nil
	}
	var chart bytes.Buffer
	drawChart(&chart, o.benchmark, curves)
	return os.WriteFile(o.svg, chart.Bytes(), 0o666)
}

func (p pass) run(ctx context.Context, address string, ranks int, each func(bench.Row) error) error {
	var transports []*conn.Transport
	for range ranks {
		t, err := conn.NewTransport(p.config)
		if err != nil {
			return err
		}
		defer t.Close()
		transports = append(transports, t)
	}
	return bench.Run(ctx, address, p.plan, transports, each)
}
