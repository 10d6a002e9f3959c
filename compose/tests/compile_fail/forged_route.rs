use kvrelay::plan::Route;

fn unchecked() -> Route {
    Route {}
}

fn main() {}
